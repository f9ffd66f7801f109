from tests.families.conftest import labels_file, saved

__all__ = ["labels_file", "saved"]
