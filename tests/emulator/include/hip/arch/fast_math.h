#pragma once

#include "emulator/block.h"
