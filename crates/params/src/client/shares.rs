//! A version as its nodes sent it, before it is put together.

use ndwire_frame::DType;

use super::delivery::{self, Delivery};
use super::version::Replica;
use crate::executor::Copies;
use crate::{Error, Executor, RefusalKind, Version, number};

/// One version, as the shares that its nodes hold. They can go straight into memory of the
/// caller's, where a [`Version`] of several nodes would need memory of its own.
pub struct Shares {
    delivery: Delivery,
    only: Option<usize>,
}

impl Shares {
    pub(super) fn new(delivery: Option<Delivery>, only: Option<usize>) -> Result<Self, Error> {
        Ok(Self { delivery: delivery.ok_or_else(|| super::unreadable("it has no values"))?, only })
    }

    /// Puts them together. A tensor that lies on one node is not copied.
    pub fn join(self) -> Result<Version, Error> {
        let mut replica = Replica::new(self.delivery.plan.clone());
        replica.apply(&self.delivery, self.only)?;
        replica.version.lists_aliases = self.only.is_none();
        Ok(replica.version)
    }

    /// Copies tensors, by name, to memory of exactly their length, on several threads if they are
    /// large. It writes nothing if one is a table, was not pulled, or does not fit.
    ///
    /// ```
    /// # use ndwire_params::frame::{Part, ndarray::array};
    /// # use ndwire_params::{Client, ClientOptions, Node, NodeOptions, Training};
    /// # let node = Node::start("127.0.0.1:0".parse()?, &NodeOptions::default())?;
    /// # let client = Client::connect(&node.address().to_string(), &ClientOptions::default())?;
    /// let mut model = client.create("w", &[Part::new("bias", &array![1.0f32, 2.0])], Training::default())?;
    /// let mut bias = [0f32; 2];
    /// model.pull_shares(None)?.copy_into([("bias", bytemuck::cast_slice_mut(&mut bias))])?;
    /// assert_eq!(bias, [1.0, 2.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn copy_into<'a>(
        &self,
        targets: impl IntoIterator<Item = (&'a str, &'a mut [u8])>,
    ) -> Result<(), Error> {
        self.convert_into(targets.into_iter().map(|(name, target)| (name, None, target)))
    }

    /// Like [`copy_into`](Self::copy_into), for targets that may have a type of their own. It
    /// converts among `f32`, `f16` and `bf16`, into aligned memory.
    pub fn convert_into<'a>(
        &self,
        targets: impl IntoIterator<Item = (&'a str, Option<DType>, &'a mut [u8])>,
    ) -> Result<(), Error> {
        let (plan, mut copies) = (&self.delivery.plan, Copies::default());
        let patches = self.delivery.patches().map_err(super::unreadable)?;
        for (name, dtype, target) in targets {
            let place = plan.place_of(name)?;
            let tensor = &plan.spec.tensors[place];
            let dtype = dtype.unwrap_or(tensor.dtype);
            let is_aligned =
                target.is_empty() || target.as_ptr().addr().is_multiple_of(dtype.size());
            let cause = match target.len() {
                _ if tensor.is_table() => "a table has no fixed length".to_owned(),
                _ if self.only.is_some_and(|only| only != place) => "it was not pulled".to_owned(),
                _ if !number::is_convertible(tensor.dtype, dtype) => {
                    format!("its target is {dtype}")
                }
                _ if dtype != tensor.dtype && !is_aligned => "its target is misaligned".to_owned(),
                len if len != tensor.rows() * tensor.columns() * dtype.size() => {
                    format!("its target has {len} bytes")
                }
                _ => {
                    let own = &patches[patches.partition_point(|it| it.tensor < place)..];
                    let own = &own[..own.partition_point(|it| it.tensor == place)];
                    delivery::gather(own, dtype, target, &mut copies).map_err(super::unreadable)?;
                    continue;
                }
            };
            let cause = format!("the tensor is {tensor}, but {cause}");
            return Err(RefusalKind::Mismatch.because(cause).into());
        }
        copies.make(Executor::copier());
        Ok(())
    }
}
