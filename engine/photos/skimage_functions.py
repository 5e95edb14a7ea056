"""The functions of scikit-image that we use, behind one module's import lock.

Its subpackages import each other, so two threads that each import one may get a partially initialized module.
Import this inside a function, since scikit-image is optional and takes a second to load.
"""

from skimage.measure import regionprops
from skimage.morphology import local_maxima, reconstruction, skeletonize
from skimage.segmentation import watershed

__all__ = ["local_maxima", "reconstruction", "regionprops", "skeletonize", "watershed"]
