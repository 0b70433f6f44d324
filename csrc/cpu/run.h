// Runs a launch on the CPU: picks the instruction set, and spreads the chunks over threads.
#pragma once

#include <string>
#include <vector>

#include "rules.h"

namespace acss {

std::vector<std::string> supported_isas();  // widest first
std::string current_isa();
void select_isa(const std::string& name);

// Memory that a launch works in. It is kept between launches, which then allocate nothing.
struct CpuScratch {
  std::vector<Sums> partials;
  std::vector<RowStep> row_steps;
  std::vector<Counters> counters;
};

// Fills in `launch.row_steps` and the status. The counters of the rows that move are advanced.
void decide_on_cpu(const Launch& launch, const Group* groups, Counters* counters);

// Reduces, decides and updates, as far as the launch asks.
void run_on_cpu(Launch launch, const std::vector<Group>& groups, std::vector<Row>& rows,
                CpuScratch& scratch, int threads);

}  // namespace acss
