//! A model's calls of functions.

use ndwire_frame::Part;

use super::Model;
use crate::function::{
    Aggregate, Combine, Data, Function, Operator, Read, Registered, Results, Split, Statistic,
};
use crate::piece::{Form, MAX_OPERANDS, Outgoing, Piece, Shipment};
use crate::protocol::{Edit, Reading};
use crate::{
    Error, Holder, Init, Refusal, RefusalKind, Scalar, Selection, Tensor, TensorSpec, Values,
};

impl Model {
    /// Runs a function on the nodes. A read waits as a [`pull`](Self::pull) would. An update
    /// makes a version at once, and leaves the open pass alone.
    ///
    /// ```
    /// # use ndwire_params::frame::{Part, ndarray::array};
    /// # use ndwire_params::{Client, ClientOptions, Node, NodeOptions, Selection, Training};
    /// use ndwire_params::function::{Dot, Map, Mapping};
    /// # let node = Node::start("127.0.0.1:0".parse()?, &NodeOptions::default())?;
    /// # let client = Client::connect(&node.address().to_string(), &ClientOptions::default())?;
    /// let mut model = client.create("w", &[Part::new("", &array![[1, -2], [3, 4]])], Training::default())?;
    /// model.call("", &Map(Mapping::Abs, Selection::Rows(&[0])))?;
    /// assert_eq!(model.call("", &Dot(0, 1))?, 11.into());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn call<F: Function>(&mut self, tensor: &str, function: &F) -> Result<F::Output, Error> {
        let (plan, place) = (self.route.plan.clone(), self.place_of(tensor)?);
        let tensor = &plan.spec.tensors[place];
        let (piece, shape) =
            describe(place, tensor, function).map_err(|refusal| self.about(refusal))?;
        let everywhere = || Vec::from_iter(Some(0..shape.iter().product()));
        let parts = if F::UPDATES {
            self.update_with(F::NAME, vec![piece]).map(|()| Vec::new())?
        } else if self.is_apart(&piece) {
            vec![(self.read_here::<F>(piece)?, everywhere())]
        } else {
            let mut shipments = Shipment::split(&plan, vec![piece]);
            let delivery =
                self.exchange(None, Some(Reading::Call(F::NAME.to_owned())), &shipments)?;
            if let [only] = &mut shipments[..] {
                only.places = everywhere();
            }
            delivery
                .iter()
                .flat_map(|it| it.results())
                .zip(shipments.into_iter().map(|it| it.places))
                .collect()
        };
        Ok(function
            .merge(Results { tensor, shape, parts })
            .map_err(|refusal| self.about(refusal))?)
    }

    /// Some elements of a tensor, in the selection's shape.
    pub fn read(&mut self, tensor: &str, selection: Selection<'_>) -> Result<Tensor, Error> {
        self.call(tensor, &Read(selection))
    }

    /// Rows of a tensor, in the order of the list.
    pub fn pull_rows(&mut self, tensor: &str, rows: &[u64]) -> Result<Tensor, Error> {
        self.read(tensor, Selection::Rows(rows))
    }

    /// A statistic of a whole tensor.
    pub fn aggregate(&mut self, tensor: &str, statistic: Statistic) -> Result<Scalar, Error> {
        self.call(tensor, &Aggregate(statistic, Selection::Whole))
    }

    /// Replaces values of any of the tensors, as one version. The rule's state stays.
    pub fn set(&mut self, values: &[Part<'_>]) -> Result<(), Error> {
        self.combine(Operator::Set, values)
    }

    /// A [`Combine`] for any of the tensors, as one version.
    pub fn combine(&mut self, operator: Operator, values: &[Part<'_>]) -> Result<(), Error> {
        let mut pieces =
            super::fit(&self.route.plan, values).map_err(|refusal| self.about(refusal))?;
        let args = encode_args(&operator)?;
        pieces.iter_mut().for_each(|piece| piece.args.clone_from(&args));
        self.update_with(Combine::NAME, pieces)
    }

    /// Reads the operands that do not lie beside their row, so that they can be sent along.
    pub(super) fn fetch_operands(&mut self, pieces: &mut [Outgoing<'_>]) -> Result<(), Error> {
        for piece in pieces {
            if let (true, Form::Rows(rows)) = (self.is_apart(piece), &piece.form) {
                // An update does not wait for a pass, so neither does this.
                let (worker, basis) = (self.worker.take(), self.basis);
                let name = self.spec().tensors[piece.tensor].name.clone();
                let values = self.pull_rows(&name, rows);
                (self.worker, self.basis) = (worker, basis);
                let is_selected =
                    rows.iter().map(|&row| piece.selection == Selection::Rows(&[row]));
                (piece.data, piece.form) =
                    (Some(values?.into()), Form::FetchedRows(is_selected.collect()));
            }
        }
        Ok(())
    }

    fn update_with(&mut self, function: &str, mut pieces: Vec<Outgoing<'_>>) -> Result<(), Error> {
        self.fetch_operands(&mut pieces)?;
        let shipments = Shipment::split(&self.route.plan, pieces);
        self.exchange(Some(Edit::Call(function.to_owned())), None, &shipments).map(drop)
    }

    /// Whether an operand lies on other nodes than the selected row.
    fn is_apart(&self, piece: &Outgoing<'_>) -> bool {
        let placement = &self.route.plan.placements[piece.tensor];
        matches!((&piece.form, piece.selection), (Form::Rows(others), Selection::Rows(&[own]))
            if !others.iter().all(|&other| placement.has_together(own, other)))
    }

    /// Runs a read of rows that are apart on this side, on a copy of them from one version.
    fn read_here<F: Function>(&mut self, piece: Outgoing<'_>) -> Result<Option<Tensor>, Error> {
        let (Form::Rows(others), Selection::Rows(own)) = (&piece.form, piece.selection) else {
            return Ok(None);
        };
        let (spec, rows) = (self.spec().tensors[piece.tensor].clone(), [own, others].concat());
        let values = self.pull_rows(&spec.name, &rows)?;
        let mut holder = Holder::new(spec.with_init(Init::Zeros))?;
        let region = holder.make(Selection::Rows(&rows));
        holder.set(&region, values.values());
        let (header, function) = (piece.header(), Registered::of::<F>());
        let piece =
            Piece { header: &header, selection: piece.selection, data: Values::of::<u8>(&[]) };
        function.check(holder.spec(), &piece, true).map_err(|refusal| self.about(refusal))?;
        Ok(function.read(&holder, &piece))
    }
}

/// The checked piece of a call, and the shape of its selection.
fn describe<'a, F: Function>(
    place: usize,
    tensor: &TensorSpec,
    function: &'a F,
) -> Result<(Outgoing<'a>, Vec<usize>), Refusal> {
    let Split { args, selection, data } = function.split(tensor)?;
    let (shape, args) = (selection.shape(tensor)?, encode_args(&args)?);
    let mismatch = |cause: String| Err(RefusalKind::Mismatch.because(cause));
    let (form, data) = match (data, selection) {
        (Data::None, _) => (Form::None, None),
        (Data::PerElement(values), _) => {
            super::check_values(tensor, selection, values)?;
            (Form::Operands(1), Some(values.into()))
        }
        (Data::PerRow(values), Selection::Rows(rows))
            if values.shape().first() == Some(&rows.len()) =>
        {
            (Form::PerRow, Some(values.into()))
        }
        (Data::PerRow(values), _) => {
            return mismatch(format!(
                "arguments of shape {:?} are not one list for each selected row",
                values.shape()
            ));
        }
        (Data::Rows(others), Selection::Rows([_])) if others.len() <= MAX_OPERANDS => {
            Selection::Rows(&others).shape(tensor)?;
            (Form::Rows(others), None)
        }
        (Data::Rows(_), _) => {
            return mismatch(format!(
                "one selected row may have up to {MAX_OPERANDS} rows as operands"
            ));
        }
    };
    Ok((Outgoing { tensor: place, selection, form, data, args }, shape))
}

fn encode_args(args: &impl serde::Serialize) -> Result<Vec<u8>, Refusal> {
    postcard::to_vec(args).map_err(|error| {
        RefusalKind::Invalid.because(format!("the arguments cannot be sent: {error}"))
    })
}
