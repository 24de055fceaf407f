"""Force, torque and movement: the tooth's coordinate frame, and features."""
