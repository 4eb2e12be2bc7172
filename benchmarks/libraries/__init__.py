"""Each library's way of doing the jobs, one file a library. Only the process that measures a library imports it."""

# name: (its class of jobs, the package that must be installed)
LIBRARIES = {
    "kernax": ("benchmarks.libraries.kernax:Kernax", "kernax"),
    "kernax-estimators": ("benchmarks.libraries.kernax_estimators:KernaxEstimators", "kernax"),
    "sklearn": ("benchmarks.libraries.sklearn:ScikitLearn", "sklearn"),
    "himalaya": ("benchmarks.libraries.himalaya:Himalaya", "himalaya"),
    "gpytorch": ("benchmarks.libraries.gpytorch:GPyTorch", "gpytorch"),
    "gpytorch-cg": ("benchmarks.libraries.gpytorch:GPyTorchCG", "gpytorch"),
    "torch": ("benchmarks.libraries.torch:Torch", "torch"),
    "pykeops": ("benchmarks.libraries.pykeops:PyKeOps", "pykeops"),
    "gpjax": ("benchmarks.libraries.gpjax:GPJax", "gpjax"),
    "tinygp": ("benchmarks.libraries.tinygp:TinyGP", "tinygp"),
    "jax": ("benchmarks.libraries.jax:PlainJax", "jax"),
}
