"""Force, torque and pose recordings, and the tables and calibrations that go with them."""
