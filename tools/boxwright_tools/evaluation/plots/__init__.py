"""The pictures of `eval --plots`."""

from boxwright_tools.evaluation.plots.plot_files import prepare_plots, write_plots

__all__ = ["prepare_plots", "write_plots"]
