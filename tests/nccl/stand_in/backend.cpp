// A backend for CPU tensors that behaves on the host as ProcessGroupNCCL does. Only tests use it.
//
// A thread stands for the GPU's one stream, and runs queued calls on gloo, in order. Calls return
// at once; a synchronous or coalesced one gives no Work. The first call on a communicator spins
// until its members have come. A lost peer raises nothing: the stream just stays stuck.

#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/utils/pybind.h>

#include <deque>
#include <set>
#include <thread>

namespace {

using namespace c10d;
using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<Work>;
using Kernel = std::function<WorkPtr()>;

class Stream {
 public:
  static Stream& get() {
    static auto* stream = new Stream();  // Made on first use, and so after the fork.
    return *stream;
  }

  // Returns the count of finished launches at which this one is over.
  int64_t launch(std::vector<Kernel> kernels) {
    std::lock_guard<std::mutex> lock(mutex_);
    queue_.push_back(std::move(kernels));
    wake_.notify_one();
    return ++launched_;
  }

  bool hasFinished(int64_t count) const { return finished_ >= count || aborted_; }

  void synchronize() const {
    while (!hasFinished(launched_)) std::this_thread::yield();  // CUDA spins too.
  }

  void abort() { aborted_ = true; }

 private:
  Stream() { std::thread([this] { run(); }).detach(); }

  void run() {
    for (;;) {
      std::unique_lock<std::mutex> lock(mutex_);
      wake_.wait(lock, [this] { return !queue_.empty(); });
      auto* kernels = new std::vector<Kernel>(std::move(queue_.front()));  // Kept, for the GIL.
      queue_.pop_front();
      lock.unlock();
      try {
        std::vector<WorkPtr> works;
        for (auto& kernel : *kernels) works.push_back(kernel());
        for (auto& work : works) work->wait();
      } catch (const std::exception&) {
        return;
      }
      ++finished_;
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::vector<Kernel>> queue_;
  std::atomic<int64_t> launched_{0}, finished_{0};
  std::atomic<bool> aborted_{false};
};

// As on a GPU, a wait orders later work and does not block, and the future is complete at once.
class Launched : public Work {
 public:
  Launched(int64_t count, const Tensors& outputs)
      : count_(count),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors())) {
    future_->markCompleted(c10::IValue(outputs));
  }
  bool wait(std::chrono::milliseconds) override { return true; }
  bool isCompleted() override { return Stream::get().hasFinished(count_); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  int64_t count_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

class StandIn : public Backend {
 public:
  StandIn(c10::intrusive_ptr<Store> store, c10::intrusive_ptr<Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), store_(store), gloo_(gloo) {}

  const std::string getBackendName() const override { return "nccl"; }
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }
  void abort() override { Stream::get().abort(); }

  WorkPtr endCoalescing() override {
    auto kernels = std::move(*batch_);
    batch_.reset();
    return c10::make_intrusive<Launched>(Stream::get().launch(kernels), Tensors{});
  }

  WorkPtr allreduce(Tensors& tensors, const AllreduceOptions& options) override {
    return issue([=, gloo = gloo_]() mutable { return gloo->allreduce(tensors, options); },
                 tensors, options.asyncOp);
  }

  WorkPtr broadcast(Tensors& tensors, const BroadcastOptions& options) override {
    auto work = issue([=, gloo = gloo_]() mutable { return gloo->broadcast(tensors, options); },
                      tensors, options.asyncOp);
    return readByTorch(work, options.asyncOp);
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const AllgatherOptions& options) override {
    auto work = issue([=, gloo = gloo_]() mutable { return gloo->allgather(outputs, inputs); },
                      outputs[0], options.asyncOp);
    return readByTorch(work, options.asyncOp);
  }

  WorkPtr barrier(const BarrierOptions& options) override {
    auto work = issue([gloo = gloo_] { return gloo->barrier(); }, {}, options.asyncOp);
    Stream::get().synchronize();
    return work;
  }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    return issue([=, gloo = gloo_]() mutable { return gloo->send(tensors, peer, 0); }, tensors,
                 true, peer);
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return issue([=, gloo = gloo_]() mutable { return gloo->recv(tensors, peer, 0); }, tensors,
                 true, peer);
  }

 private:
  WorkPtr issue(Kernel kernel, const Tensors& outputs, bool isAsync, int peer = -1) {
    connect(batch_ ? -1 : peer);
    if (batch_) {
      batch_->push_back(kernel);
      return nullptr;
    }
    auto count = Stream::get().launch({kernel});
    return isAsync ? c10::make_intrusive<Launched>(count, outputs) : nullptr;
  }

  // DDP reads these results through a copy to the host, which on a GPU would wait for them.
  static WorkPtr readByTorch(WorkPtr work, bool isAsync) {
    if (isAsync) Stream::get().synchronize();
    return work;
  }

  void connect(int peer) {
    if (!connected_.insert(peer).second) return;
    auto key = peer < 0 ? "all" : c10::str(std::min(rank_, peer), ":", std::max(rank_, peer));
    store_->add(key, 1);
    while (store_->add(key, 0) < (peer < 0 ? size_ : 2)) std::this_thread::yield();
  }

  c10::intrusive_ptr<Store> store_;
  c10::intrusive_ptr<Backend> gloo_;
  std::set<int> connected_;
  std::optional<std::vector<Kernel>> batch_;
};

}  // namespace

PYBIND11_MODULE(nccl_stand_in, module) {
  using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;
  module.def("create", [](c10::intrusive_ptr<Store> store, c10::intrusive_ptr<Backend> gloo) {
    return c10::intrusive_ptr<Backend>(c10::make_intrusive<StandIn>(store, gloo));
  });
  module.def("synchronize", [] { Stream::get().synchronize(); }, Unlocked());
  // As autograd's thread for a GPU does, which has no Python frame.
  module.def(
      "all_reduce_from_a_native_thread",
      [](c10::intrusive_ptr<ProcessGroup> group, Tensors tensors) {
        std::thread([&] { group->allreduce(tensors); }).join();
      },
      Unlocked());
}
