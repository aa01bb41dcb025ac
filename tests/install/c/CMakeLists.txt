cmake_minimum_required(VERSION 3.25)
project(c_user LANGUAGES C)

find_package(gradwire 0.1 REQUIRED) # A later version must satisfy it.
find_package(Threads REQUIRED)
add_executable(c_client ../client.c)
target_link_libraries(c_client PRIVATE gradwire::gradwire Threads::Threads m)
