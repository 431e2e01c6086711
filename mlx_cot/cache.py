"""`python -m mlx_cot.cache`"""

from mlx_cot.cli.cache import main

if __name__ == "__main__":
    raise SystemExit(main())
