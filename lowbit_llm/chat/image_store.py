"""The images that a model has encoded, by their content."""

from collections import OrderedDict
from weakref import WeakValueDictionary

from ..generation.images import EncodedImage
from ..generation.runtime import LanguageModel, runtime_of
from ..replies.fingerprint import Fingerprint

_RECENT_BYTES = 256 * 2**20


class ImageStore:
    """Finds every image that a cache still holds, and keeps the latest others."""

    def __init__(self) -> None:
        self._identity: tuple[str, ...] = ()
        self._alive = WeakValueDictionary[str, EncodedImage]()
        self._recent = OrderedDict[str, EncodedImage]()

    def follow_model(self, identity: Fingerprint) -> None:
        """Forgets all if the model has changed. Hooks are not counted as a change."""
        if identity[:3] != self._identity:
            self._identity = identity[:3]
            self._alive.clear()
            self._recent.clear()

    def get(self, key: str) -> EncodedImage | None:
        return self._alive.get(key)

    def keep(self, image: EncodedImage) -> None:
        self._alive[image.key] = self._recent[image.key] = image
        self._recent.move_to_end(image.key)
        excess = sum(each.rows.nbytes for each in list(self._recent.values())) - _RECENT_BYTES
        while excess > 0 and len(self._recent) > 1:
            excess -= self._recent.popitem(last=False)[1].rows.nbytes


def image_store_of(model: LanguageModel) -> ImageStore:
    kept = runtime_of(model).encoded_images
    store: ImageStore = kept.value or ImageStore()
    kept.value = store
    return store
