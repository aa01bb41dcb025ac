cmake_minimum_required(VERSION 3.25)
project(fetching_user LANGUAGES C CXX)

include(FetchContent)
FetchContent_Declare(gradwire GIT_REPOSITORY "${GRADWIRE_URL}" GIT_TAG main)
FetchContent_MakeAvailable(gradwire)

add_executable(cpp_client ../client.cpp)
target_link_libraries(cpp_client PRIVATE gradwire::gradwire)

find_package(Threads REQUIRED)
add_executable(c_client ../client.c)
target_link_libraries(c_client PRIVATE gradwire::gradwire Threads::Threads m)
