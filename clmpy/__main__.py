"""``python -m clmpy``: fit the wine ratings with and without a random judge, and print both."""

from clmpy import clm, clmm, datasets

if __name__ == "__main__":
    wine = datasets.load_wine()
    print(clm("rating ~ contact + temp", data=wine).summary(), end="\n\n")
    print(clmm("rating ~ contact + temp + (1 | judge)", data=wine).summary())
