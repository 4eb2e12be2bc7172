"""scikit-learn estimators: one call from a raw table to a tuned model."""

from kernax.estimators.classifier import KernelClassifier
from kernax.estimators.kernel_ridge import KernelRidge
from kernax.estimators.regressor import KernelRegressor
from kernax.estimators.summary import Summary

__all__ = ["KernelClassifier", "KernelRegressor", "KernelRidge", "Summary"]
