"""`python -m mlx_cot.export`"""

from mlx_cot.cli.export import main

if __name__ == "__main__":
    raise SystemExit(main())
