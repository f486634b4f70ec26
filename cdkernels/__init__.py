"""Fused kernels for cross-domain recognition.

The public API is the names below, `cdkernels.functional` and `cdkernels.compat`.
"""

from cdkernels import functional
from cdkernels._backends import active_backend, backend, instruction_set
from cdkernels.nn.bridge import BridgeFeatLoss, BridgeProbLoss, CrossEntropyLabelSmooth, DivLoss
from cdkernels.nn.convert import convert_bn, convert_bn_idm, convert_dsbn, convert_dsbn_idm
from cdkernels.nn.dropout import DomainGuidedDropout
from cdkernels.nn.dsbn import (
    DSBN1d,
    DSBN1d_idm,
    DSBN2d,
    DSBN2d_idm,
    FusedBatchNorm1d,
    FusedBatchNorm2d,
)
from cdkernels.nn.idm import IDM
from cdkernels.nn.impact import ImpactAccumulator, impact_scores
from cdkernels.nn.triplet import TripletLoss, TripletLossXBM
from cdkernels.nn.xbm import XBM
from cdkernels.retrieval.jaccard import compute_jaccard_distance, jaccard_graph, pseudo_labels
from cdkernels.retrieval.ranking import evaluate_rank, evaluate_retrieval
from cdkernels.retrieval.reranking import re_ranking
from cdkernels.retrieval.single_shot import single_shot_cmc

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
    "DomainGuidedDropout",
    "FusedBatchNorm1d",
    "FusedBatchNorm2d",
    "ImpactAccumulator",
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
    "impact_scores",
    "instruction_set",
    "jaccard_graph",
    "pseudo_labels",
    "re_ranking",
    "single_shot_cmc",
]
