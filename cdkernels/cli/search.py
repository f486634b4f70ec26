import argparse
from collections.abc import Iterator

from cdkernels._errors import InputError
from cdkernels._files import as_text_cell, picture_path, user_path, write_csv
from cdkernels.cli._shared import add_image_arguments, opened_model, output_file
from cdkernels.inference.embeddings import features_of
from cdkernels.inference.matches import check_can_be_drawn, plot_matches
from cdkernels.inference.outputs import refuse_overwriting
from cdkernels.plots.figures import picture_format, try_drawing
from cdkernels.retrieval.knn.search import most_similar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_image_arguments(parser)
    parser.add_argument(
        "--gallery",
        type=user_path,
        required=True,
        help="images to search, or the .npy file that embed wrote",
    )
    parser.add_argument("--gallery-split", help="only this split of the gallery's data set")
    parser.add_argument(
        "--out",
        type=output_file,
        required=True,
        help="a CSV file of query, rank, match and similarity",
    )
    parser.add_argument("--top", type=int, default=10, help="matches per query (10)")
    parser.add_argument(
        "--plot", type=picture_path, help="draw the queries and their matches to this file"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.top < 1:
        raise InputError(f"`top`: expected at least 1, got {arguments.top}")
    refuse_overwriting(
        [arguments.out, arguments.plot], [arguments.run, arguments.images, arguments.gallery]
    )
    if arguments.plot:
        picture_format(arguments.plot)

    model = opened_model(arguments)
    queries = features_of(model, arguments.images, arguments.split)
    gallery = features_of(model, arguments.gallery, arguments.gallery_split)
    for side in (queries, gallery) if arguments.plot else ():
        check_can_be_drawn(side)
    rows, similarities = most_similar(
        queries.values, gallery.values, arguments.top, model.loading.device
    )

    header = ["query", "rank", "match", "similarity"]
    header += ["query_bbox"] * bool(queries.boxes) + ["match_bbox"] * bool(gallery.boxes)

    def lines() -> Iterator[tuple[object, ...]]:
        for query, name in enumerate(queries.names):
            for rank, row in enumerate(rows[query]):
                match, score = as_text_cell(gallery.names[row]), f"{similarities[query, rank]:.8f}"
                boxes = *queries.boxes[query : query + 1], *gallery.boxes[row : row + 1]
                yield as_text_cell(name), rank + 1, match, score, *boxes

    write_csv(arguments.out, header, lines())
    print(f"{arguments.out}: {rows.shape[1]} matches for each of {len(rows)} queries")
    if arguments.plot:
        try_drawing(arguments.plot, plot_matches, queries, gallery, rows, similarities)
