"""Loads YAML files into typed specs."""

from dejarun.config.deployment import Deployment, Job, Receiver
from dejarun.config.loading import load

__all__ = ["Deployment", "Job", "Receiver", "load"]
