"""The stateless ops behind the modules."""

from cdkernels.ops.augment import augment_images
from cdkernels.ops.crop import crop_landmarks
from cdkernels.ops.dropout import domain_guided_dropout
from cdkernels.ops.dsbn import domain_batch_norm
from cdkernels.ops.graph import graph_convolution, graph_stack
from cdkernels.ops.idm import idm_mix
from cdkernels.ops.impact import sample_impact_scores
from cdkernels.ops.mining import hardest_pairs

__all__ = [
    "augment_images",
    "crop_landmarks",
    "domain_batch_norm",
    "domain_guided_dropout",
    "graph_convolution",
    "graph_stack",
    "hardest_pairs",
    "idm_mix",
    "sample_impact_scores",
]
