"""The stateless ops behind the modules."""

from cdkernels.ops.dsbn import domain_batch_norm
from cdkernels.ops.idm import idm_mix
from cdkernels.ops.mining import hardest_pairs

__all__ = ["domain_batch_norm", "hardest_pairs", "idm_mix"]
