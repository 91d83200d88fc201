"""The array type that weights and logits share."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
