"""Tensor layouts at a model's inputs and outputs."""

import pytest


@pytest.mark.ovgate("built-in::layouts")
def test_layouts(cell, gate):
    gate(cell)
