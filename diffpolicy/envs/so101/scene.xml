<!--
An SO-101 on a table, from primitives. scene.py adds the cubes and paints the wood.
Link lengths, masses, joint limits, servo constants and the wrist camera's pose are those of MuJoCo Menagerie's
robotstudio_so101 (Apache-2.0). With every joint at zero, each body's x points forwards and its z up.
-->
<mujoco model="so101">
  <compiler angle="degree"/>
  <!-- Four steps to an action. -->
  <option timestep="0.008333333333333333" integrator="implicitfast" iterations="20" tolerance="1e-6"/>
  <size memory="1M"/>
  <statistic extent="1"/>
  <visual>
    <quality numslices="10" numstacks="1" numquads="1" shadowsize="0" offsamples="0"/>
    <headlight active="0"/>
    <map znear="0.005" zfar="5"/>
  </visual>

  <default>
    <!-- Softer contacts let the jaws sink into a light cube, and stiffer ones shoot it away when it is pinched. -->
    <geom type="box" contype="0" conaffinity="0" solref="0.017 1" solimp="0.98 0.995 0.001" material="plastic"/>
    <joint axis="0 1 0" damping="0.6" frictionloss="0.052" armature="0.028"/>
    <position kp="998.22" kv="2.731" forcerange="-2.94 2.94" timeconst="0.05" inheritrange="1"/>
    <default class="servo"><geom rgba="0.1 0.1 0.11 1"/></default>
    <!-- Collision bits: 1 for the arm, 2 for cubes. The arm does not collide with itself. -->
    <default class="solid"><geom contype="1"/></default>
    <default class="furniture"><geom conaffinity="3" friction="0.6"/></default>
    <default class="tray"><geom conaffinity="3" friction="0.6" rgba="0.93 0.93 0.9 1"/></default>
    <default class="cube"><geom contype="2" conaffinity="3" friction="0.6" mass="0.015"/></default>
    <default class="clutter"><geom group="3" size="0.01 0.01 0.01" pos="0 0 -1" euler="0 0 10"/></default>
  </default>

  <asset>
    <texture name="wood" type="2d" builtin="flat" width="128" height="128"/>
    <!-- Not white, so that a brighter light shows: lighting is clipped before it multiplies a texture. -->
    <material name="wood" texture="wood" rgba="0.73 0.73 0.73 1" texrepeat="4 8" specular="0"/>
    <material name="grey" rgba="0.5 0.5 0.52 1" specular="0"/>
    <material name="plastic" rgba="1 0.82 0.12 1" specular="0"/>
  </asset>

  <worldbody>
    <light directional="true" dir="-0.5 0.25 -1" ambient="0.4 0.4 0.4" diffuse="0.65 0.65 0.65" castshadow="false"/>
    <camera name="front" pos="0.49 0.14 0.29" xyaxes="-0.425 0.905 0 -0.498 -0.234 0.835" fovy="48"/>
    <geom name="table" class="furniture" type="plane" pos="0.3 0 0" size="0.6 1.5 4" material="wood"/>
    <geom name="wall" type="plane" pos="-0.3 0 0.5" zaxis="1 0 0" size="0.5 2 4" rgba="0.95 0.95 0.92 1"/>
    <geom name="clutter0" class="clutter"/>
    <geom name="clutter1" class="clutter"/>
    <geom name="clutter2" class="clutter"/>

    <body name="base">
      <geom pos="0.015 0 0.008" size="0.043 0.05 0.008"/>
      <geom pos="-0.005 0 0.042" size="0.02 0.026 0.028"/>
      <geom class="servo" pos="0.03 0 0.04" size="0.0226 0.0124 0.0175"/>
      <body name="shoulder" pos="0.0388 0 0.0624">
        <joint name="shoulder_pan" axis="0 0 -1" range="-110 110"/>
        <inertial pos="0.0308 0 0.0253" mass="0.1" diaginertia="8.4e-5 8.1e-5 2.4e-5"/>
        <geom pos="0.019 0 0.012" size="0.03 0.024 0.014"/>
        <geom class="servo" pos="0.0304 0 0.0437" size="0.0124 0.0175 0.0226"/>
        <body name="upper_arm" pos="0.0304 0 0.0542">
          <joint name="shoulder_lift" range="-100 100"/>
          <inertial pos="0.0084 0 0.0898" mass="0.103" diaginertia="1.47e-4 1.42e-4 4.1e-5"/>
          <geom pos="0 0.025 0.01" size="0.012 0.004 0.024"/>
          <geom pos="0 -0.025 0.01" size="0.012 0.004 0.024"/>
          <geom pos="0 0 0.08" size="0.012 0.029 0.046"/>
          <geom class="servo" pos="0.0175 0 0.1126" size="0.0226 0.0175 0.0124"/>
          <body name="forearm" pos="0.028 0 0.1126">
            <joint name="elbow_flex" range="-96.8 83.1"/>
            <inertial pos="0.0981 0 0.0032" mass="0.104" diaginertia="2.9e-5 1.45e-4 1.6e-4"/>
            <geom pos="0.01 0.025 0" size="0.024 0.004 0.012"/>
            <geom pos="0.01 -0.025 0" size="0.024 0.004 0.012"/>
            <geom class="solid" pos="0.07 0 0" size="0.036 0.029 0.012"/>
            <geom class="servo" pos="0.1224 0 0.0052" size="0.0226 0.0175 0.0124"/>
            <body name="wrist" pos="0.1349 0 0.0052">
              <joint name="wrist_flex" range="-95 95"/>
              <inertial pos="0.0386 0.01 0" mass="0.079" diaginertia="2.5e-5 2.1e-5 3.7e-5"/>
              <geom pos="0.008 0.025 0" size="0.02 0.004 0.012"/>
              <geom pos="0.008 -0.025 0" size="0.02 0.004 0.012"/>
              <geom pos="0.025 0 0" size="0.006 0.029 0.016"/>
              <geom class="servo" contype="1" pos="0.044 0.01 0" size="0.0155 0.0226 0.0124"/>
              <body name="hand" pos="0.0611 0 0">
                <joint name="wrist_roll" axis="-1 0 0" range="-157.2 162.8"/>
                <inertial pos="0.0252 0 0" mass="0.099" diaginertia="3.5e-5 4.3e-5 2.8e-5"/>
                <geom class="solid" pos="0.019 0 -0.015" size="0.019 0.021 0.016"/>
                <geom class="servo" contype="1" pos="0.0234 0 0.0117" size="0.0124 0.0175 0.0186"/>
                <geom class="solid" pos="0.058 0 -0.0185" size="0.023 0.01 0.006" euler="0 -9 0"/>
                <geom name="fixed_jaw" class="solid" pos="0.091 0 -0.0115" size="0.013 0.006 0.0035"/>
                <site name="grasp" pos="0.095 0 0.0045" group="3"/>
                <geom pos="0.03 0.034 0" size="0.003 0.016 0.012"/>
                <geom class="servo" pos="0.0452 0.0596 0" size="0.003 0.019 0.019" euler="0 0 -33.2"/>
                <camera name="wrist" pos="0.0531 0.0544 -0.003" xyaxes="0 0 1 0.548 0.837 0" fovy="61"/>
                <body name="jaw" pos="0.0234 0 0.0202">
                  <joint name="gripper" axis="0 -1 0" range="-10 100"/>
                  <inertial pos="0.03 0 -0.0016" mass="0.012" diaginertia="1.9e-6 5.3e-6 6.6e-6"/>
                  <geom type="cylinder" size="0.01 0.022" zaxis="0 1 0"/>
                  <geom class="solid" pos="0.033 0 0.001" size="0.026 0.01 0.006" euler="0 8 0"/>
                  <!-- Its face is parallel to the fixed jaw's when they are a cube's width apart. -->
                  <geom name="moving_jaw" class="solid" pos="0.0675 0 -0.0075" size="0.013 0.006 0.0035" euler="0 6.6 0"/>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position joint="shoulder_pan"/>
    <position joint="shoulder_lift"/>
    <position joint="elbow_flex"/>
    <position joint="wrist_flex"/>
    <position joint="wrist_roll"/>
    <position joint="gripper" forcerange="-1.47 1.47"/>  <!-- LeRobot halves the gripper's torque -->
  </actuator>
</mujoco>
