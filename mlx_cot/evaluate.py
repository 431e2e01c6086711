"""`python -m mlx_cot.evaluate`"""

from mlx_cot.cli.evaluate import main

if __name__ == "__main__":
    raise SystemExit(main())
