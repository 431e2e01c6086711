"""`python -m mlx_cot.bench`"""

from mlx_cot.cli.bench import main

if __name__ == "__main__":
    raise SystemExit(main())
