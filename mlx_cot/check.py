"""`python -m mlx_cot.check`"""

from mlx_cot.cli.check import main

if __name__ == "__main__":
    raise SystemExit(main())
