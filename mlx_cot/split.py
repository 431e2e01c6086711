"""`python -m mlx_cot.split`"""

from mlx_cot.cli.split import main

if __name__ == "__main__":
    raise SystemExit(main())
