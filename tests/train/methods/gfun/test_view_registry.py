from typing import get_args

from mmedge.commands.train import train
from mmedge.train.methods.gfun.settings import VIEW_COLUMN_KINDS, ViewName
from mmedge.train.methods.gfun.views.registry import VIEWS


def test_the_settings_and_the_command_list_every_view():
    (option,) = (parameter for parameter in train.params if parameter.name == "view")
    assert [*VIEWS] == [*VIEW_COLUMN_KINDS] == [*get_args(ViewName)] == [*option.type.choices]
