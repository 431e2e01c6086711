"""`python -m mlx_cot.filter`"""

from mlx_cot.cli.filter import main

if __name__ == "__main__":
    raise SystemExit(main())
