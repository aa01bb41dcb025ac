#include "support/exit_status.hpp"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  return gradwire::test::exit_status(RUN_ALL_TESTS());
}
