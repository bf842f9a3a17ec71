"""Time, peak memory and quality of each public call."""

import tempfile
from functools import partial

import numpy as np
from scipy.ndimage import convolve
from skimage.metrics import peak_signal_noise_ratio
from skimage.transform import downscale_local_mean

import fastsep as fs

from . import common
from .planted import create_waveforms, plant_events


class Operators(common.Tracked):
    params = (["convolve", "analyze", "synthesize maps", "synthesize codes"], ["separable", "dense", "mixed"])
    param_names = ["operator", "kind"]

    def prepare_call(self, operator: str, kind: str) -> None:
        bank = common.create_bank(kind)
        image = common.load_image()
        if operator == "synthesize maps":
            self.call = partial(bank.synthesize, bank.analyze(image))
        elif operator == "synthesize codes":
            self.call = partial(bank.synthesize, fs.encode(image, bank).codes)
        else:
            self.call = partial(getattr(bank, operator), image)

    def compute_quality(self, result: np.ndarray) -> float:
        return result.std()


class Encode(common.Tracked):
    params = (["working-set", "fista", "admm"], ["separable", "dense", "mixed"])
    param_names = ["solver", "kind"]

    def prepare_call(self, solver: str, kind: str) -> None:
        self.call = partial(fs.encode, common.load_image(), common.create_bank(kind), solver=solver)


class EncodeOptions(common.Tracked):
    params = ["mask", "positive", "wrap", "garrote", "ista", "dense codes"]
    param_names = ["option"]

    def prepare_call(self, option: str) -> None:
        image = common.load_image()
        options = {
            "mask": {"weights": np.random.default_rng(0).random(image.shape) < 0.5},
            "positive": {"positive": True},
            "wrap": {"boundary": "wrap"},
            "garrote": {"garrote": 0.5},
            "ista": {"solver": "ista"},
            "dense codes": {"lam": 0.1 * fs.encode(image, fs.pretrained(), tol=0, max_iter=0).lam},
        }
        self.call = partial(fs.encode, image, fs.pretrained(), tol=0, max_iter=20, **options[option])


class ArrayStores(common.Tracked):
    params = ["encode", "convolve", "reconstruct"]
    param_names = ["call"]

    def prepare_call(self, call: str) -> None:
        self.directory = tempfile.TemporaryDirectory()
        image = np.pad(
            common.load_image(), (0, 3000 - common.IMAGE_SIDE), "symmetric"
        )  # large enough to be read in chunks
        np.save(f"{self.directory.name}/image.npy", image)
        source = np.load(f"{self.directory.name}/image.npy", mmap_mode="r")
        bank = fs.pretrained("separable-8")[:8]
        create_output = partial(np.lib.format.open_memmap, f"{self.directory.name}/out.npy", "w+", np.float32)
        if call == "encode":
            self.call = lambda: fs.encode(source, bank).codes.values
        elif call == "convolve":
            self.call = partial(bank.convolve, source, out=create_output((len(bank), *image.shape)))
        else:
            self.call = partial(fs.encode(source, bank).reconstruct, out=create_output(image.shape))

    def teardown(self, call: str) -> None:
        self.directory.cleanup()

    def compute_quality(self, result: np.ndarray) -> float:
        return np.abs(result).mean()


class CodeOperations(common.Tracked):
    params = ["add", "slice", "select_pixels", "compute_activity"]
    param_names = ["operation"]

    def prepare_call(self, operation: str) -> None:
        image = common.load_image()
        codes = fs.encode(image, fs.pretrained()).codes
        other_codes = fs.encode(image.T, fs.pretrained()).codes
        self.call = {
            "add": lambda: (codes + other_codes).values,
            "slice": lambda: codes[:, 50:200, 30:].values,
            "select_pixels": lambda: codes.select_pixels(image > 0.5).values,
            "compute_activity": partial(codes.compute_activity, 9),
        }[operation]

    def compute_quality(self, result: np.ndarray) -> float:
        return np.abs(result).sum()


class Learn(common.Tracked):
    params = (["working-set", "online", "split", "apg"], ["separable", "dense"])
    param_names = ["method", "kind"]

    def prepare_call(self, method: str, kind: str) -> None:
        self.call = partial(fs.learn, common.load_training_images(), kind=kind, method=method, tol=0, max_iter=30)


class LearnWithUserPenalty(common.Tracked):
    def prepare_call(self) -> None:
        images = [image[:64, :64] for image in common.load_training_images()]
        self.call = partial(fs.learn, images, 16, 8, penalty=common.UserRidge(0.1), tol=0, max_iter=10)


class FitFilters(common.Tracked):
    def prepare_call(self) -> None:
        images = common.load_training_images()
        self.call = partial(fs.fit_filters, images, [fs.encode(image, fs.pretrained()) for image in images])


class Approximate(common.Tracked):
    params = ["tensor", "svd", "nuclear"]
    param_names = ["method"]

    def prepare_call(self, method: str) -> None:
        self.call = partial(fs.approximate, fs.pretrained("dense-12"), 30, method=method, preserve_sum=False)

    def compute_quality(self, result: fs.ApproximateResult) -> float:
        return result.error


class Restore(common.Tracked):
    params = (["denoise", "inpaint"], ["unrolled", "l1"])
    param_names = ["task", "method"]

    def prepare_call(self, task: str, method: str) -> None:
        self.clean = common.load_image()
        rng = np.random.default_rng(0)
        if task == "denoise":
            noisy = self.clean + 0.1 * rng.standard_normal(self.clean.shape, np.float32)
            self.call = partial(fs.denoise, noisy, method=method)
        else:
            self.call = partial(fs.inpaint, self.clean, rng.random(self.clean.shape) < 0.5, method=method)

    def compute_quality(self, result: np.ndarray) -> float:
        return peak_signal_noise_ratio(self.clean, result, data_range=1)


class Invert(common.Tracked):
    params = ["deblur", "upscale", "denoise film"]
    param_names = ["task"]

    def prepare_call(self, task: str) -> None:
        self.clean = common.load_image()
        rng = np.random.default_rng(0)
        if task == "deblur":
            psf = np.ones((5, 5)) / 25
            self.call = partial(fs.deblur, convolve(self.clean, psf) + rng.normal(0, 0.01, self.clean.shape), psf)
        elif task == "upscale":
            self.call = partial(fs.upscale, downscale_local_mean(self.clean, 2), 2)
        else:
            self.clean = np.stack([self.clean[index : index + 96, :96] for index in range(16)])
            self.call = partial(fs.denoise, self.clean + rng.normal(0, 0.1, self.clean.shape))

    def compute_quality(self, result: np.ndarray) -> float:
        return peak_signal_noise_ratio(self.clean, result, data_range=1)


class DenoiseBlind(common.Tracked):
    params = ["photon", "correlated"]
    param_names = ["noise"]

    def prepare_call(self, noise: str) -> None:
        self.clean = common.load_image()
        rng = np.random.default_rng(0)
        if noise == "photon":
            noisy = rng.poisson(30 * self.clean) / 30
        else:
            white = rng.normal(0, 0.1, self.clean.shape)
            noisy = self.clean + (white + np.roll(white, 1, 0) + np.roll(white, 1, 1) + np.roll(white, 1, (0, 1))) / 4
        self.call = partial(fs.denoise, noisy.astype(np.float32))

    def compute_quality(self, result: np.ndarray) -> float:
        return peak_signal_noise_ratio(self.clean, result, data_range=1)


class FitChain(common.Tracked):
    params = ["given", "chosen"]
    param_names = ["supports"]

    def prepare_call(self, supports: str) -> None:
        if supports == "given":
            self.call = partial(fs.fit_chain, *common.create_cosine_pair(), supports=fs.dilated_supports(7, 5))
        else:
            self.call = partial(fs.fit_chain, common.create_curvelet(), taps=72)

    def compute_quality(self, result: fs.ChainResult) -> float:
        return result.error


class ApplyChain(common.Tracked):
    params = ["convolve", "adjoint"]
    param_names = ["operator"]

    def prepare_call(self, operator: str) -> None:
        chain = fs.Chain(fs.dilated_supports(7, 5), np.full((7, 25), 1 / 25))
        self.call = partial(getattr(chain, operator), common.load_image())

    def compute_quality(self, result: np.ndarray) -> float:
        return result.std()


class Recording(common.Tracked):
    params = (["learn", "encode", "find_events"], [1, 64])
    param_names = ["job", "channel_count"]

    def prepare_call(self, job: str, channel_count: int) -> None:
        planted = plant_events(create_waveforms(300), channel_count, 100_000, rate=3e-4, noise=0.05, drift=1, seed=0)
        encode = partial(fs.encode, planted.values, planted.bank, channel_axis=0)
        self.call = {
            "learn": partial(fs.learn, planted.values, 3, 300, channel_axis=0, multichannel=True),
            "encode": encode,
            "find_events": encode().codes.find_events,
        }[job]

    def compute_quality(self, result: fs.LearnResult | fs.EncodeResult | np.ndarray) -> float:
        return len(result) if isinstance(result, np.ndarray) else result.objective
