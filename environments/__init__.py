"""Simulators and their task families. Importing this package registers the Gymnasium environments."""

import gymnasium

# Maps the name in each Gymnasium id to the `module:Class` of its simulator, which is imported on first use.
SIMULATORS = {
    "Bandit": "bandit:BanditSimulator",
    "TabularMDP": "tabular:TabularMdpSimulator",
    "Navigation": "navigation:NavigationSimulator",
    "DarkRoom": "dark_room:DarkRoomSimulator",
    "CartPole": "cart_pole:CartPoleSimulator",
    "Pendulum": "pendulum:PendulumSimulator",
    "Cheetah": "cheetah:CheetahSimulator",
    "MetaWorld": "meta_world:MetaWorldSimulator",
}

for _name, _reference in SIMULATORS.items():
    gymnasium.register(
        f"tasksuite/{_name}-v0",
        entry_point="tasksuite.environments.entry_points:SingleEnv",
        vector_entry_point="tasksuite.environments.entry_points:create_vector_env",
        kwargs={"simulator": f"tasksuite.environments.{_reference}"},
    )
