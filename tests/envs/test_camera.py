import numpy as np
import pytest

from diffpolicy.envs import camera, opengl
from diffpolicy.utils.errors import UserError

mujoco = pytest.importorskip("mujoco")

BOX_ON_A_FLOOR = """
<mujoco><worldbody>
  <camera name="top" pos="0 0 1"/>
  <geom type="plane" size="2 2 1" rgba="0 0 1 1"/>
  <body mocap="true" pos="0.3 0.2 0"><geom type="box" size="0.1 0.1 0.1" rgba="1 0 0 1" group="1"/></body>
</worldbody></mujoco>
"""


def test_wide_cameras_share_a_context_and_draw_their_own_data():
    try:
        opengl.choose_backend()
    except UserError as error:
        pytest.skip(str(error))
    model = mujoco.MjModel.from_xml_string(BOX_ON_A_FLOOR)
    camera.draw_cheaply(model)
    here, moved, no_box = mujoco.MjData(model), mujoco.MjData(model), mujoco.MjvOption()
    moved.mocap_pos[0, :2] *= -1
    no_box.geomgroup[1] = 0
    for data in (here, moved):
        mujoco.mj_forward(model, data)
    cameras = [
        camera.Camera(model, data, "top", 64, 48, option)
        for data, option in [(here, None), (moved, None), (here, no_box)]
    ]
    first, second, third = (image[..., 0] > image[..., 2] for image in map(camera.Camera.image, cameras))
    assert first.shape == (48, 64) and first.sum() == first[:24, 32:].sum() > 0
    assert second.sum() == second[24:, :32].sum() > 0 and not third.any()
    assert len({camera._CONTEXTS[each] for each in cameras}) == 1
    points = cameras[0].points()
    np.testing.assert_allclose(points[points[:, 2] > 0.099].mean(axis=0), [0.3, 0.2, 0.1], atol=0.01)
    for each in cameras:
        each.close()
