"""Says how a data set was read, and what about it would spoil a run."""

from collections import Counter
from typing import Any

import numpy as np

from cdkernels._console import say, warn
from cdkernels.data.image_set import Domain, ImageSet, without_junk


def counts(domain: Domain) -> dict[str, Any]:
    """0 stands for no ids or no cameras. Junk is no identity."""
    splits = {}
    for name, part in domain.splits.items():
        identities = 0 if part.ids is None else len(set(part.ids.tolist()) - {-1})
        cameras = 0 if part.cameras is None else len(np.unique(part.cameras))
        splits[name] = {"images": len(part), "identities": identities, "cameras": cameras}
    is_pattern = domain.layout == "pattern" or domain.left_out
    left_out = {"left_out": domain.left_out} if is_pattern else {}
    return {"layout": domain.layout, "splits": splits, **left_out}


def what_is_left_out(domain: Domain) -> str:
    fault = "do not match the pattern" if domain.layout == "pattern" else "lie beside the splits"
    return f"{domain.left_out} images {fault}, and are left out"


def table(domain: Domain) -> str:
    lines = [f"{domain.path}, read as {domain.layout}", "  split       images  identities  cameras"]
    for name, row in counts(domain)["splits"].items():
        images, identities, cameras = row.values()
        lines.append(f"  {name:8}{images:10}{identities or '-':>12}{cameras or '-':>9}")
    if domain.left_out:
        lines.append(f"  {what_is_left_out(domain)}")
    if domain.id_names and len(domain.id_names) <= 10:
        lines.append(f"  names: {', '.join(domain.id_names)}")
    return "\n".join(lines)


def has_match(query: ImageSet, gallery: ImageSet) -> np.ndarray:
    """For each query, whether the gallery has its id from another camera."""
    ids, gallery_ids = np.asarray(query.ids), np.asarray(gallery.ids)
    if query.cameras is None or gallery.cameras is None:
        return np.isin(ids, gallery_ids)
    of_id = Counter(gallery_ids.tolist())
    of_view = Counter(zip(gallery_ids.tolist(), gallery.cameras.tolist(), strict=True))
    views = zip(ids.tolist(), query.cameras.tolist(), strict=True)
    return np.array([of_id[identity] > of_view[identity, cam] for identity, cam in views], bool)


def _test_parts(domain: Domain) -> list[ImageSet]:
    return [without_junk(domain.splits[name]) for name in ("query", "gallery")]


def why_unscorable(domain: Domain) -> str | None:
    """For retrieval."""
    if not domain.has_labelled("query", "gallery"):
        return "has no labelled query and gallery"
    query, gallery = _test_parts(domain)
    if (query.cameras is None) != (gallery.cameras is None):
        return "has cameras for only one of its query and gallery"
    if has_match(query, gallery).any():
        return None
    if np.isin(np.asarray(query.ids), np.asarray(gallery.ids)).any():
        return "shows each query's identity from one camera alone, and such a match does not count"
    return "has none of its queries' identities in its gallery"


def _tests_that_train(domain: Domain) -> int:
    train = domain.splits.get("train")
    if train is None or train.are_arrays or train.boxes is not None:
        return 0
    tested = (domain.splits.get(name) for name in ("query", "gallery", domain.test_name))
    return len(set(train.images) & {file for part in tested if part for file in part.images})


def remark_on(domain: Domain) -> None:
    if domain.doubt:
        say(f"{domain.path} is read without labels, since {domain.doubt}")
    if shared := _tests_that_train(domain):
        warn(f"{domain.path}: {shared} test images are training images too")
    if not domain.has_labelled("query", "gallery"):
        if domain.test_name == "val":
            say(f"{domain.path} has no labels for its test images, so val stands in for them")
        return
    if reason := why_unscorable(domain):
        warn(f"{domain.path} {reason}, so it cannot be scored")
    elif unmatched := int((~has_match(*_test_parts(domain))).sum()):
        say(
            f"{domain.path}: {unmatched} queries have no match from another camera, and are not scored"
        )


def announce(domain: Domain) -> Domain:
    say(table(domain))
    remark_on(domain)
    return domain
