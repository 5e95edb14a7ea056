import numpy as np
import pytest
from PIL import Image

from engine.drawing import append_legend, format_class_caption


@pytest.mark.parametrize("name", ["café", "Bär", "łódź", "țărână", "дерево", "δέντρο"])
def test_european_names_are_drawn(name):
    assert format_class_caption(3, name) == name


def test_legend_distinguishes_accents_and_numbers_unsupported_names():
    def drawn(name):
        return np.array(append_legend(Image.new("RGB", (9, 9)), [(3, name)], {3: (0, 0, 0)}))

    assert not np.array_equal(drawn("é"), drawn("ä"))
    assert np.array_equal(drawn("e\u0301"), drawn("é"))
    assert np.array_equal(drawn("猫"), drawn("class 3"))
