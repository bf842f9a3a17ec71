"""`Codes.find_events`, its table from the command, and the plots of atoms and events."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import reference
from click.testing import CliRunner
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import fastsep as fs
from fastsep.cli.main import main

CODES = fs.Codes.from_dense([[0, 1, 3, 0, 0, -2, 0, 0], [0, 0, 0, 0.5, 0, 0, 0, 0]])


def run_command(command):
    return CliRunner().invoke(main, command.split(), catch_exceptions=False)


def read_table(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("shape", "channel_axis"), [((60,), ()), ((3, 20), (0,)), ((9, 11), ()), ((7, 6, 3), (2,)), ((5, 6, 7), ())]
)
def test_events_are_the_connected_components_of_each_map(shape, channel_axis, rng):
    maps = (rng.random((3, *shape)) < 0.6 ** len(shape) / 1.2) * rng.standard_normal((3, *shape))
    structure = np.zeros((3,) * maps.ndim, bool)
    structure[1, *(1 if axis in channel_axis else slice(None) for axis in range(len(shape)))] = True
    labels, event_count = ndimage.label(maps != 0, structure)
    indices = np.arange(1, event_count + 1)
    centers = np.rint(ndimage.center_of_mass(np.abs(maps), labels, indices))
    expected = np.column_stack([centers, ndimage.sum_labels(maps, labels, indices)])

    events = fs.Codes.from_dense(maps, channel_axis).find_events()
    assert events.dtype.names == ("filter", *(f"axis_{axis}" for axis in range(len(shape))), "amplitude")
    assert_allclose(sorted(events.tolist()), sorted(expected.tolist()))
    positions = [event[1:-1] for event in events.tolist()]
    assert positions == sorted(positions)


def test_codes_without_non_zeros_give_an_empty_table():
    events = fs.Codes.from_dense(np.zeros((2, 4, 5), np.float32)).find_events()
    assert events.shape == (0,)
    assert events.dtype.names == ("filter", "axis_0", "axis_1", "amplitude")


@pytest.mark.usefixtures("working_directory")
def test_the_command_writes_one_table_for_all_files():
    CODES.save("a.npz")
    (2 * CODES).save("é,b.npz")
    result = run_command("events a.npz é,b.npz --sampling-rate 4 -o events.csv --json")
    assert json.loads(result.stdout)["results"][0]["events"] == 6
    rows = read_table("events.csv")
    assert rows[0] == {"file": "a.npz", "filter": "0", "axis_0": "2", "amplitude": "4.0", "seconds": "0.5"}
    assert rows[5] == {"file": "é,b.npz", "filter": "0", "axis_0": "5", "amplitude": "-4.0", "seconds": "1.25"}
    assert Path("events.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert "--overwrite" in run_command("events a.npz -o events.csv").stderr


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(
    "name", ["=1+1.npz", "+1.npz", "-1.npz", "@A1.npz", " =1.npz", "\N{FULLWIDTH EQUALS SIGN}1.npz"]
)
def test_a_file_name_is_not_written_as_a_formula(name):
    CODES.save(name)
    run_command("events . -o events.csv")
    assert {row["file"] for row in read_table("events.csv")} == {f"'{name}"}


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bank.npz", "not codes"),
        ("signal.npz image.npz", "differ in their axis count"),
        ("image.npz --sampling-rate 1", "is for signals"),
        ("signal.npz --sampling-rate 0", "--sampling-rate"),
    ],
)
def test_the_command_refuses_other_inputs_and_writes_nothing(arguments, message):
    reference.WAVELETS.save("bank.npz")
    CODES.save("signal.npz")
    fs.Codes.from_dense(np.ones((1, 2, 2))).save("image.npz")
    result = run_command(f"events {arguments} -o events.csv")
    assert result.exit_code == 1
    assert message in result.stderr
    assert not Path("events.csv").exists()


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(("epoch_shape", "option"), [((), ""), ((4,), "--channel-axis 1")])
def test_the_command_goes_from_a_recording_or_epochs_to_their_events(epoch_shape, option, rng):
    positions = np.arange(50, 800, 100)
    maps = np.zeros((1, *epoch_shape, 800), np.float32)
    maps[..., positions] = 1
    trace = reference.WAVELETS[0].synthesize(maps, channel_axis=0 if epoch_shape else None)
    np.save("recording.npy", rng.normal(trace[..., None, :] * np.arange(1, 6)[:, None], 0.1).astype(np.float32))
    run_command(f"learn recording.npy --multichannel {option} --positive --filters 1 --size 24 -o atoms.npz")
    run_command("encode recording.npy --bank atoms.npz -o codes.npz")
    run_command("events codes.npz -o events.csv")
    found = [int(row[f"axis_{len(epoch_shape)}"]) for row in read_table("events.csv")]
    assert_allclose(found, np.tile(positions, epoch_shape), atol=2)


@pytest.mark.parametrize("is_dense", [False, True])
def test_an_atom_is_drawn_as_its_pattern_and_its_waveform(is_dense):
    bank = fs.SeparableBank([[1, 2, -1], [0, 1, 0]], channels=[[1, -2], [1, 1]])
    ax = fs.plot.atoms(fs.DenseBank(bank.to_dense(), multichannel=True) if is_dense else bank, Figure().add_subplot())
    assert_allclose(ax.patches[0].get_data().values, [-0.225, 0.45])
    assert_allclose(ax.lines[0].get_ydata(), [-0.225, -0.45, 0.225])
    assert len(ax.lines) == len(ax.patches) == 2
    with pytest.raises(ValueError, match="filters of signals"):
        fs.plot.atoms(fs.pretrained())


@pytest.mark.parametrize("shape", [(8,), (20, 8), (8, 3)])
def test_events_are_drawn_over_the_trace_in_seconds(shape, rng):
    signal = rng.standard_normal(shape)
    signal.flat[2] = np.nan
    ax = fs.plot.events(CODES, signal, Figure().add_subplot(), start=1, stop=5, sampling_rate=2)
    ax.figure.draw_without_rendering()
    assert [[segment[0, 0] for segment in lines.get_segments()] for lines in ax.collections] == [[1], [1.5]]
    assert len(ax.lines) == min(signal.size // 8, 16)
    assert_array_equal(ax.lines[0].get_xdata(), [0.5, 1, 1.5, 2])
    with pytest.raises(ValueError, match="signal has shape"):
        fs.plot.events(CODES, np.ones(7))
    with pytest.raises(ValueError, match="one recording"):
        fs.plot.events(fs.Codes.from_dense(np.ones((1, 2, 8)), (0,)))
