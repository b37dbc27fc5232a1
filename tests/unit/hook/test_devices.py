"""A script that names GPUs itself stays on the job's own."""

import pytest

from gpuq_hook import devices


@pytest.mark.parametrize("own", ["0,1", "1,2", "2,3", "3,0", "1,2,5", "GPU-a,GPU-b"])
def test_ranks_that_each_name_their_place_get_a_gpu_each(own):
    names = own.split(",")
    given = [devices._corrected(str(place), own) for place in range(len(names))]
    assert sorted(given) == sorted(names)
    assert [devices._corrected(name, own) for name in names] == names
