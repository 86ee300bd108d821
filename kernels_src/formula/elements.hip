// What the generated functor of an elementwise loss builds on.
#pragma once

#include "elements/elements.hip"
#include "formula/functions.hip"
