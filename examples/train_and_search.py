"""Adapts a model to a new site and finds a person there: python train_and_search.py LABELLED SITE"""

import sys

import cdkernels

labelled, site = sys.argv[1:]
short = {"warmup_iters": 60, "epochs": 1, "iters": 10}  # leave these out for a real run
result = cdkernels.train("idm", source=labelled, target=site, out="run", **short)
model = cdkernels.load(result.folder)
gallery = model.embed(f"{site}/gallery")
queries, names, rows, similarities = model.search(f"{site}/query", gallery, top=3)
for query, matches, cosines in zip(queries, rows, similarities, strict=True):
    print(query, names[matches[0]], f"{cosines[0]:.3f}", sep="\t")
