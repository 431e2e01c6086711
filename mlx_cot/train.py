"""`python -m mlx_cot.train`"""

from mlx_cot.cli.train import main

if __name__ == "__main__":
    raise SystemExit(main())
