"""Map the top-level `zoo/` and `export/` directories into the `renn_tf` package."""

from setuptools import find_packages, setup

PACKAGE_DIRECTORIES = {"renn_tf": "renn_tf", "renn_tf.zoo": "zoo", "renn_tf.export": "export"}
DATA_EXTENSIONS = (
    "json",
    "keras",
    "npz",
    "txt",
    "md",
    "html",
    "css",
    "js",
    "j2",
    "kt",
    "kts",
    "xml",
    "proto",
)

setup(
    package_dir=PACKAGE_DIRECTORIES,
    packages=[
        name
        for package, directory in PACKAGE_DIRECTORIES.items()
        for name in (package, *(f"{package}.{child}" for child in find_packages(directory)))
    ],
    package_data={"": ["py.typed", "*.pyi", *(f"**/*.{extension}" for extension in DATA_EXTENSIONS)]},
)
