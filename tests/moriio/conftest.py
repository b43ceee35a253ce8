from tests.support.mori import mori_folder, with_mori  # noqa: F401
