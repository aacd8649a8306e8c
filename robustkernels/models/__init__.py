"""Backbones, and what adds exits to them or reads their features."""

from robustkernels.models.normalize import Normalize

__all__ = ["Normalize"]
