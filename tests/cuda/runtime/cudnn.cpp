// The answers that torch needs from cuDNN: that one plan exists, and where an RNN's weights lie.
#include <cudnn.h>

#include <cstring>

struct cudnnTensorStruct {
  cudnnDataType_t type;
  int rows, columns;
};

struct cudnnRNNStruct {
  cudnnDataType_t type;
  int gates, biases, directions, inputs, hidden, projected, layers;

  size_t item_size() const { return type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2; }
  int matrices() const { return 2 * gates + (projected < hidden); }

  // A layer has a matrix for each gate's input, one for each gate's state, and maybe a projection.
  cudnnTensorStruct matrix(int layer, int index) const {
    if (index >= 2 * gates) return {type, projected, hidden};
    if (index >= gates) return {type, hidden, projected};
    return {type, hidden, layer < directions ? inputs : projected * directions};
  }

  // In elements. Here each direction counts as a layer. All the biases follow all the matrices.
  size_t matrix_offset(int layer, int index) const {
    size_t offset = 0;
    for (int earlier = 0; earlier < layer * matrices() + index; earlier++) {
      cudnnTensorStruct shape = matrix(earlier / matrices(), earlier % matrices());
      offset += size_t(shape.rows) * shape.columns;
    }
    return offset;
  }

  size_t bias_offset(int layer, int index) const {
    return matrix_offset(layers * directions, 0) + size_t(layer * biases + index) * hidden;
  }
};

extern "C" {

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t* count, void* values) {
  // Each number is zero, each list of descriptors has one item, and other lists are empty.
  size_t size = type == CUDNN_TYPE_INT64 ? 8 : type == CUDNN_TYPE_INT32 ? 4 : 0;
  if (values && room) memset(values, 0, size);
  if (count) *count = size || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* tensor) {
  return *tensor = new cudnnTensorStruct{}, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) {
  return delete tensor, CUDNN_STATUS_SUCCESS;
}

// Torch asks this only of the descriptors that cudnnGetRNNWeightParams fills.
cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, int, cudnnDataType_t* type,
                                         int* dimensions, int* sizes, int*) {
  *type = tensor->type;
  *dimensions = 3;
  sizes[0] = 1, sizes[1] = tensor->rows, sizes[2] = tensor->columns;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t* rnn) {
  return *rnn = new cudnnRNNStruct{}, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t rnn) {
  return delete rnn, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t, cudnnRNNMode_t cell,
                                       cudnnRNNBiasMode_t, cudnnDirectionMode_t direction,
                                       cudnnRNNInputMode_t, cudnnDataType_t type, cudnnDataType_t,
                                       cudnnMathType_t, int32_t inputs, int32_t hidden,
                                       int32_t projected, int32_t layers, cudnnDropoutDescriptor_t,
                                       uint32_t) {
  int gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1;
  int directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
  *rnn = {type, gates, 2 * gates, directions, inputs, hidden, projected, layers};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t rnn, size_t* size) {
  *size = rnn->bias_offset(rnn->layers * rnn->directions, 0) * rnn->item_size();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t rnn, int32_t layer, size_t,
                                      const void* weights, int32_t index,
                                      cudnnTensorDescriptor_t matrix, void** matrix_start,
                                      cudnnTensorDescriptor_t bias, void** bias_start) {
  char* start = static_cast<char*>(const_cast<void*>(weights));
  if (matrix) *matrix = rnn->matrix(layer, index);
  if (matrix_start) *matrix_start = start + rnn->matrix_offset(layer, index) * rnn->item_size();
  if (bias) *bias = {rnn->type, rnn->hidden, 1};
  if (bias_start) *bias_start = start + rnn->bias_offset(layer, index) * rnn->item_size();
  return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
