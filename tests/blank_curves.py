"""Rendering curves.png takes longer than most of the tests' trainings. Mark a test `curves` to render it."""

from matplotlib.figure import Figure


class BlankFigure(Figure):
    """Every panel is made and plotted, and then left out of the picture."""

    def savefig(self, *arguments, **options):
        Figure(figsize=(1, 1)).savefig(*arguments, **options)
