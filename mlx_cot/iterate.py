"""`python -m mlx_cot.iterate`"""

from mlx_cot.cli.iterate import main

if __name__ == "__main__":
    raise SystemExit(main())
