"""The transform as a Python loop over lines: IN.csv OUT.svm."""

import sys

with open("churn_featindex.txt") as index:
    features = dict(line.rstrip("\n").rsplit(" ", 1) for line in index if not line.startswith("#"))
with open(sys.argv[1]) as table, open(sys.argv[2], "w") as output:
    next(table)
    for line in table:
        _, *values, label = line.rstrip("\n").split(",")
        entries = [features[f"{field}:{value}"] + ":1" for field, value in enumerate(values)]
        output.write(label + " " + " ".join(entries) + "\n")
