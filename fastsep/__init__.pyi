from ._load import load as load
from ._monitor import ConvergenceWarning as ConvergenceWarning
from ._monitor import Step as Step
from .approximation.approximate import ApproximateResult as ApproximateResult
from .approximation.approximate import approximate as approximate
from .banks.base import Bank as Bank
from .banks.chain import Chain as Chain
from .banks.chain import ChainBank as ChainBank
from .banks.codes import Codes as Codes
from .banks.dense import DenseBank as DenseBank
from .banks.mixed import MixedBank as MixedBank
from .banks.pretrained import pretrained as pretrained
from .banks.separable import SeparableBank as SeparableBank
from .chains.fit import ChainResult as ChainResult
from .chains.fit import fit_chain as fit_chain
from .chains.supports import dilated_supports as dilated_supports
from .coding.encode import EncodeResult as EncodeResult
from .coding.encode import encode as encode
from .learning.learn import LearnResult as LearnResult
from .learning.learn import learn as learn
from .restoration.denoise import denoise as denoise
from .restoration.denoiser import Denoiser as Denoiser
from .restoration.inpaint import inpaint as inpaint
from .restoration.noise import estimate_sigma as estimate_sigma
from .restoration.training import train_denoiser as train_denoiser

__version__: str
