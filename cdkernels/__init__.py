"""Fused kernels for cross-domain recognition.

The public API is the names below, `cdkernels.functional` and `cdkernels.compat`.
"""

from cdkernels import _native as _native  # first: it checks torch's version

# isort: split
from cdkernels import _moved as _moved
from cdkernels import functional
from cdkernels._api import Model, Result, load, train
from cdkernels._backends import active_backend, backend, instruction_set
from cdkernels._errors import InputError
from cdkernels.nn.adversarial import (
    DomainDiscriminator,
    RandomProjection,
    cdan_loss,
    dann_loss,
    hafn_loss,
    prediction_entropy,
    reversal_strength,
    reverse_gradient,
    safn_loss,
)
from cdkernels.nn.banks import ClusterBank, GaussianBank, MeanBank, initialize_bank
from cdkernels.nn.bridge import BridgeFeatLoss, BridgeProbLoss, CrossEntropyLabelSmooth, DivLoss
from cdkernels.nn.cluster_memory import ClusterMemory
from cdkernels.nn.dropout import DomainGuidedDropout
from cdkernels.nn.dsbn import (
    DSBN1d,
    DSBN1d_idm,
    DSBN2d,
    DSBN2d_idm,
    FusedBatchNorm1d,
    FusedBatchNorm2d,
)
from cdkernels.nn.dsbn.convert import convert_bn, convert_bn_idm, convert_dsbn, convert_dsbn_idm
from cdkernels.nn.fusion import fuse, fusion_report, unfuse
from cdkernels.nn.gather import GatherRows
from cdkernels.nn.graph import GraphConvolution, GraphStack
from cdkernels.nn.idm import IDM
from cdkernels.nn.impact import ImpactAccumulator, impact_scores
from cdkernels.nn.pooling import GeneralizedMeanPooling
from cdkernels.nn.triplet import TripletLoss, TripletLossXBM
from cdkernels.nn.xbm import XBM
from cdkernels.ops.crop import crop_landmarks
from cdkernels.retrieval.jaccard import compute_jaccard_distance, jaccard_graph, pseudo_labels
from cdkernels.retrieval.ranking import evaluate_rank, evaluate_retrieval
from cdkernels.retrieval.reranking import re_ranking
from cdkernels.retrieval.single_shot import single_shot_cmc

__all__ = [
    "IDM",
    "XBM",
    "BridgeFeatLoss",
    "BridgeProbLoss",
    "ClusterBank",
    "ClusterMemory",
    "CrossEntropyLabelSmooth",
    "DSBN1d",
    "DSBN1d_idm",
    "DSBN2d",
    "DSBN2d_idm",
    "DivLoss",
    "DomainDiscriminator",
    "DomainGuidedDropout",
    "FusedBatchNorm1d",
    "FusedBatchNorm2d",
    "GatherRows",
    "GaussianBank",
    "GeneralizedMeanPooling",
    "GraphConvolution",
    "GraphStack",
    "ImpactAccumulator",
    "InputError",
    "MeanBank",
    "Model",
    "RandomProjection",
    "Result",
    "TripletLoss",
    "TripletLossXBM",
    "active_backend",
    "backend",
    "cdan_loss",
    "compute_jaccard_distance",
    "convert_bn",
    "convert_bn_idm",
    "convert_dsbn",
    "convert_dsbn_idm",
    "crop_landmarks",
    "dann_loss",
    "evaluate_rank",
    "evaluate_retrieval",
    "functional",
    "fuse",
    "fusion_report",
    "hafn_loss",
    "impact_scores",
    "initialize_bank",
    "instruction_set",
    "jaccard_graph",
    "load",
    "prediction_entropy",
    "pseudo_labels",
    "re_ranking",
    "reversal_strength",
    "reverse_gradient",
    "safn_loss",
    "single_shot_cmc",
    "train",
    "unfuse",
]

__version__ = "0.3.0"
