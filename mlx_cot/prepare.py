"""`python -m mlx_cot.prepare`"""

from mlx_cot.cli.prepare import main

if __name__ == "__main__":
    raise SystemExit(main())
