"""Normal noise with a level for each channel of stacked rows."""

from typing import Any, ClassVar

import equinox as eqx

from kernax.arrays import Array, xp
from kernax.kernels.channels import Channels
from kernax.likelihoods.gaussian import Gaussian
from kernax.likelihoods.laplace import Sites
from kernax.solvers.rows import Data


class ChannelNoise(Gaussian):
    """Each channel's noise is λ times a ratio. The evidence is that of the measurements in their own units."""

    noise: Array
    channels: Channels = eqx.field()  # type: ignore[misc]

    is_plain: ClassVar[bool] = False

    def weights(self, X: Array, weight: Array) -> Array:
        return weight / self.channels.select(self.channels.noise_ratios(self.noise), X)

    def sites(self, data: Data, state: Any, dtype: Any) -> Sites:
        return Sites(data, self.channels.select(xp.log(self.channels.unit), data.X) * (data.weight > 0))


class OutputNoise(ChannelNoise):
    """For correlated outputs."""

    noise: Array = eqx.field(metadata={"domain": "positive", "path": "outputs.noise"})

    closed_form: ClassVar[bool] = True


class SlopeNoise(ChannelNoise):
    """For values and slopes."""

    noise: Array = eqx.field(metadata={"domain": "positive", "path": "gradient_noise"})

    closed_form: ClassVar[bool] = True
