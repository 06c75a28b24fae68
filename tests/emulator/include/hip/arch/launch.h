#pragma once

#include "emulator/launch.h"
