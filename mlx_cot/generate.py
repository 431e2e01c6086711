"""`python -m mlx_cot.generate`"""

from mlx_cot.cli.generate import main

if __name__ == "__main__":
    raise SystemExit(main())
