"""Fused kernels for cross-domain recognition.

The public API is the names below, `cdkernels.functional` and `cdkernels.compat`.
"""

from cdkernels import functional
from cdkernels._backends import active_backend, backend, instruction_set
from cdkernels.nn.bridge import BridgeFeatLoss, BridgeProbLoss, CrossEntropyLabelSmooth, DivLoss
from cdkernels.nn.convert import convert_bn, convert_bn_idm, convert_dsbn, convert_dsbn_idm
from cdkernels.nn.dsbn import (
    DSBN1d,
    DSBN1d_idm,
    DSBN2d,
    DSBN2d_idm,
    FusedBatchNorm1d,
    FusedBatchNorm2d,
)
from cdkernels.nn.idm import IDM
from cdkernels.nn.triplet import TripletLoss, TripletLossXBM
from cdkernels.nn.xbm import XBM
from cdkernels.retrieval.jaccard import compute_jaccard_distance, jaccard_graph, pseudo_labels
from cdkernels.retrieval.ranking import evaluate_rank, evaluate_retrieval
from cdkernels.retrieval.reranking import re_ranking

__all__ = [
    "IDM",
    "XBM",
    "BridgeFeatLoss",
    "BridgeProbLoss",
    "CrossEntropyLabelSmooth",
    "DSBN1d",
    "DSBN1d_idm",
    "DSBN2d",
    "DSBN2d_idm",
    "DivLoss",
    "FusedBatchNorm1d",
    "FusedBatchNorm2d",
    "TripletLoss",
    "TripletLossXBM",
    "active_backend",
    "backend",
    "compute_jaccard_distance",
    "convert_bn",
    "convert_bn_idm",
    "convert_dsbn",
    "convert_dsbn_idm",
    "evaluate_rank",
    "evaluate_retrieval",
    "functional",
    "instruction_set",
    "jaccard_graph",
    "pseudo_labels",
    "re_ranking",
]
